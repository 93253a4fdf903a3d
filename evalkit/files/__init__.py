"""Reading users' files, and recognising their layouts."""
