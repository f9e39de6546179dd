"""Tables split over ranks, and starting those ranks."""
