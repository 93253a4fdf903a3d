"""The built-in datasets, which give a load test its prompts."""
