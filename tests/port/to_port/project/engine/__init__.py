from .cluster import init_distributed, shut_down

__all__ = ["init_distributed", "shut_down"]
