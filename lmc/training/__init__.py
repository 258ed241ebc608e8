"""The train state and step, optimisers, the loop and trackers."""
