"""Folders and lists in, saved vectors out."""
