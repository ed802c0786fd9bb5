"""Re-exports `compute_advantage`, for programs that import it from here."""

from noeira_cli.agents.ppo import compute_advantage

__all__ = ["compute_advantage"]
