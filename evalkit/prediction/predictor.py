def require_text_generation(target): pass
