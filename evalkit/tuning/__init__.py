"""`tune`: which of a server's settings serves the most within the SLOs?"""
