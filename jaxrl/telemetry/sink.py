"""The interface between a run and a place where its logs are shown or kept."""

from jaxrl.telemetry.records import Metrics, Record, RunInfo

__all__ = ["RunInfo", "Sink"]


class Sink:
    """Override what you need. Every method runs on one thread that belongs to this sink.

    A sink that raises gets no more records, and training goes on.
    """

    episodes_per_second: float | None = None
    """Thin `Episodes` to this rate. None delivers every episode, and 0 none."""

    patience_seconds: float = 10.0
    """A longer call counts as hung. At the end, a backlog gets three times as long."""

    def open(self, info: RunInfo) -> None:
        """Called first."""

    def write(self, record: Record) -> None:
        """Called for each record. Ignore the kinds that you do not know."""

    def flush(self) -> None:
        """Called after each batch of records."""

    def close(self, status: str) -> None:
        """Called last, if `open` returned, with `finished`, `interrupted` or `failed`."""


class Dashboard(Sink):
    """A sink that holds a whole run, and so is sent whatever it lacks from before a resume.

    A bookmark says how much of each log the destination holds.
    """

    def preload(self) -> None:
        """Called on the run's own thread, to import what would leave `open` behind training."""

    def load_bookmark(self) -> dict[str, int]:
        """Called after `open`."""
        return {}

    def save_bookmark(self, bookmark: dict[str, int]) -> None:
        """Called after each `flush`. Never let the bookmark outlast records that it covers."""


class Display(Sink):
    """A sink that someone watches, and so must not stand still during a long logging window."""

    def preview(self, recent: Metrics) -> None:
        """Called between rows, with the metrics of the last moments. They are in no log."""
