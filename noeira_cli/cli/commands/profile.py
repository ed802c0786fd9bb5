"""usage: noeira profile [train's arguments]

Runs a few steady iterations under torch's profiler. It shows the time by phase and by
operator, and writes a trace that Perfetto or chrome://tracing opens.

  profile.iterations=5   steps with their updates, or for PPO whole batches
  profile.rows=20        how many operators to show
  out=FILE.json          by default, trace.json in run_dir or in a new folder under outputs/

Kernels are compiled if the whole run would compile them. With trainer.compile=false,
the operators are torch's own, one by one.
"""

from dataclasses import dataclass

from noeira_cli.cli.flags import Parser, take_options, take_out
from noeira_cli.settings import Count


@dataclass(frozen=True)
class Options:
    """The `profile.` keys."""

    iterations: Count = 5
    rows: Count = 20


def main(argv: list[str]) -> int:
    """Print the two tables."""
    flags, sources = Parser().read(argv)

    from noeira_cli.config.load import resolve
    from noeira_cli.report.display import Display, print_table
    from noeira_cli.studies.profile import profile

    given, arguments = take_options(flags.arguments, Options, "profile.")
    place_out, arguments = take_out(arguments, "profile", "trace.json")
    options, config = Options(**given), resolve(arguments, sources)
    out = place_out()
    result = profile(config, options.iterations, out, Display())

    def cells(seconds: float) -> list[str]:
        return [f"{1e3 * seconds:,.2f}", f"{seconds / result.seconds:.1%}"]

    print(f"\n{result.steps:,} steps and {result.updates:,} updates in {result.seconds:.3f} s, under the profiler")
    print_table(["phase", "ms", "share"], [[name, *cells(seconds)] for name, seconds in result.phases.items()])
    print()
    rows = [[name[:70], f"{calls:,}", *cells(seconds)] for name, calls, seconds in result.operators[: options.rows]]
    print_table(["GPU function" if result.on_gpu else "operator", "calls", "ms", "share"], rows)
    print(f"\ntrace: {out}")
    return 0
