"""What lets stock colbert-ai run FLINT."""
