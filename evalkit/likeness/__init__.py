"""`fidelity`: is a server still the same model as a reference?"""
