"""Networks: how they are described, sized, built, registered, loaded and exported."""
