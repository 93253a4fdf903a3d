"""The built-in plugins. They import only `evalkit.plugin`, as any other plugin would."""
