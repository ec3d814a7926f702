"""The kinds of model that Stagewise trains."""
