"""`offload`. `hooks` decides what moves and when, and `parcel` moves it."""
