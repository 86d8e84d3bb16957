"""What runs beside the script in each rank: it records, or replays the records."""
