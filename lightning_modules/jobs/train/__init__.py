"""`ra train`. One job is in `job.py`; the rest launches, plans, guards or tracks such jobs."""
