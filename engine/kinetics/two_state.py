"""kon and koff from the two-state chain."""

from dataclasses import replace

import numpy as np
import pandas as pd

from spotfuse.kinetics.chains import ControlledChain, DwellChain
from spotfuse.kinetics.fitting import ChainFit, fit_chain
from spotfuse.kinetics.outliers import events_and_longest, find_outliers
from spotfuse.kinetics.records import Records
from spotfuse.kinetics.selection import name_aois
from spotfuse.kinetics.tables import COLUMNS, annotate

STATES = ("unbound", "bound")
CONSTANTS = ("kon", "koff")  # of leaving each state
SEEN = 4.0  # nats by which the chain must beat "this state never occurs"
FEWEST_TO_COMPARE = 5
NOT_DETECTED = "The targets bind no more than chance or the controls: no specific binding detected"


def fit_two_state(records: Records) -> ChainFit:
    starts = [(0.1, 1e-3, 0.1), (0.1, 0.03, 0.3), (0.5, 0.01, 0.01), (0.9, 0.1, 1e-3)]
    return fit_chain(records, DwellChain((1, 1)), [np.array(start) for start in starts])


def occurs(fit: ChainFit, state: int) -> bool:
    """Whether the frames show this state (1 is bound) at all."""
    if state and fit.records.detected is False:
        return False
    without = 0.0 if state else fit.records.log_ratio.sum()
    return bool(fit.mode.log_likelihood - without > SEEN)


def plain_answer(fit: ChainFit, state: int, estimate: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Mean, lower and upper of one state's constant, less whatever only the prior would say."""
    name, constant = STATES[state], CONSTANTS[state]
    if fit.records.detected is False:
        return np.full(3, np.nan), [f"{NOT_DETECTED}. So dwell times are unknown."]
    if len(fit.records.frames) < 2:
        return np.full(3, np.nan), [f"One frame cannot give {constant}."]
    if not occurs(fit, state):
        return np.full(3, np.nan), [f"No {name} frame was seen, so {constant} is unknown."]
    if not occurs(fit, 1 - state) or fit.exits(state) < 0.5:
        note = f"No {name} dwell was seen to end, so {constant} has only an upper limit."
        return estimate * [0, 0, 1], [note]
    return estimate, []


class Rates:
    """Of one channel. With controls, only the binding that exceeds theirs counts.

    `every` record is given, `records` are those that are no outliers, and `targets` no controls.
    """

    def __init__(self, records: Records) -> None:
        self.every = self.records = records
        self.controlled, detected = None, records.detected is not False
        self.targets = replace(records.targets(), detected=detected)
        self.plain = fit_two_state(self.targets)
        odd = find_outliers(self.bound(records) > 0.5, records.is_control)
        odd = {why: rows for why, rows in odd.items() if rows.any() and not records.keep_outliers}
        if odd:
            notes = [f"Left out, for {why}: {name_aois(records.aois[odd[why]])}." for why in odd]
            records = records.only(~np.any(list(odd.values()), axis=0))
            self.records = records = replace(records, cautions=records.cautions + notes)
            self.targets = replace(records.targets(), detected=detected)
            self.plain = fit_two_state(self.targets)
        if records.detected and not occurs(self.plain, 1):
            self.targets = replace(self.targets, detected=False)
        if records.is_control.any():
            alike, apparent = fit_two_state(records), self.plain.parameters
            starts = [
                np.r_[apparent, 1e-3, apparent[1] * share, apparent[2]] for share in (0.01, 0.2)
            ]
            starts.append(np.r_[1e-3, alike.parameters[1] / 10, apparent[2], alike.parameters])
            self.controlled = fit_chain(records, ControlledChain(), starts)
            gain = self.controlled.mode.log_likelihood - alike.mode.log_likelihood
            # A few clean controls cannot overturn what the fit found against chance.
            clean = records.detected and _false_events(alike) < 2
            if not (clean or (gain > SEEN and _molecules_agree(alike))):
                self.targets = replace(self.targets, detected=False)

    @property
    def fit(self) -> ChainFit:
        return self.controlled or self.plain

    def bound(self, records: Records, fit: ChainFit | None = None) -> np.ndarray:
        """(aoi, frame) chance of being bound, by a chain of the targets; NaN past the end."""
        if not len(records.aois):
            return np.empty(records.log_ratio.shape)
        chance = replace(fit or self.plain, records=records).bound_probability()
        detected = records.is_control | bool(self.targets.detected)
        return np.where(records.watched, chance * detected[:, None], np.nan)

    def beside_controls(self) -> pd.DataFrame:
        """What the targets and the controls show when they are scored alike."""
        records, rows = self.records, {}
        bound = (replace(self.plain, records=records).bound_probability() > 0.5) & records.watched
        events, _ = events_and_longest(bound)
        for kind, own in (("targets", ~records.is_control), ("controls", records.is_control)):
            if frames := records.ends[own].sum():
                count, share = events[own].sum(), bound[own].sum() / frames
                rows[kind] = own.sum(), (events[own] > 0).mean(), share, 1000 * count / frames
        columns = ["aois", "share_ever_bound", "share_of_frames_bound", "events_per_1000_frames"]
        return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("kind")

    def table(self, level: float) -> pd.DataFrame:
        fit, clock = self.fit, self.targets.clock
        chances = fit.intervals(lambda parameters: parameters[..., 1:3], level)
        rows, notes = clock.constant(chances), []
        if not self.targets.detected:
            rows[0, :2], rows[1] = 0, np.nan
            notes.append(f"{NOT_DETECTED}. So kon has only an upper limit and koff is unknown.")
        else:
            for state in (0, 1):
                rows[state], remarks = plain_answer(self.plain, state, rows[state])
                notes += remarks
        # exp(-(kon + koff) tick) is how much of a frame's state survives to the next.
        if clock.continuous and not notes and np.prod(1 - chances[:, 0]) < 0.1:
            notes.append("Dwells are shorter than a frame, so kon and koff may be far higher.")
        table = pd.DataFrame(rows, pd.Index(CONSTANTS, name="parameter"), COLUMNS)
        return annotate(table, [fit], notes)


def _false_events(alike: ChainFit) -> float:
    bound = alike.bound_probability()[alike.records.is_control]
    return float(np.diff(bound, prepend=0).clip(0).sum())


def _molecules_agree(alike: ChainFit) -> bool:
    """Whether the targets' excess is beyond the scatter between AOIs. Real surfaces have sticky
    places, and a few that happen to be among the targets would pass a test that counts events."""
    frames, is_control = alike.bound_probability().sum(1), alike.records.is_control
    targets, controls = frames[~is_control], frames[is_control]
    if min(len(targets), len(controls)) < FEWEST_TO_COMPARE:
        return True
    error = np.sqrt(sum(each.var(ddof=1) / len(each) for each in (targets, controls)))
    return bool(targets.mean() - controls.mean() > 2 * error)
