"""`check`: does an endpoint behave?"""
