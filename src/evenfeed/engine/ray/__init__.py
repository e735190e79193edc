"""Workers that are actors of a Ray cluster. Only a loader that asks for them imports Ray."""
