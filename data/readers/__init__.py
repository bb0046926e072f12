"""Reading datasets as people save them. Paths are strings here, since there may be millions."""
