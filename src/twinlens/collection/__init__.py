"""Folders, lists and tables in, saved vectors out."""
