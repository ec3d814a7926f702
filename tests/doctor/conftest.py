from tests.launch.conftest import launch

__all__ = ["launch"]
