"""The cases, a module for each subject. Every module here is imported, and registers its own."""
