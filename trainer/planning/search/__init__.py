"""The search for a mesh, a schedule and cuts."""
