"""`lightning-kit plot`: a watched run's CSV log as a picture and a report. Nothing here needs a Trainer."""
