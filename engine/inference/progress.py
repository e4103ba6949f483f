"""A progress bar on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from spotfuse.inference.loop import Loop


@contextmanager
def progress_bar(shown: bool, label: str = "") -> Iterator[Callable[[Loop], None]]:
    if not shown:
        yield lambda loop: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    hidden = not (console.is_terminal or console.is_jupyter)  # a log gains nothing from it
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=4, disable=hidden
    ) as bar:
        task = bar.add_task(f"{label}preparing (a first run compiles kernels)", total=None)

        def show(loop: Loop) -> None:
            cooling = loop.passes >= loop.schedule.cool_from
            stage = "summarising" if loop.done else "cooling" if cooling else "fitting"
            # The end is unknown until the fit has converged.
            known = cooling or not loop.schedule.open_ended
            elbo = f", ELBO {loop.elbo:.2f} per image" if len(loop.history) else ""
            bar.update(
                task,
                description=f"{label}{stage}: pass {loop.passes}{elbo}",
                completed=loop.passes,
                total=loop.schedule.end + 1 if known else None,
            )

        yield show
