"""Users' images and texts, turned into what the towers take."""
