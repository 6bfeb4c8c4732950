"""Following a fit's steps for WatchCallback, and sending what they show."""
