"""Whether a drafter runs for one request, and how well it is doing there.

ON_TRIAL --(4 hits)--> TRUSTED        Both are awake. On trial, a drafter reads only the end of the text.
awake --(its passes would not pay)--> ASLEEP --(its time is up)--> ON_TRIAL
any --(it is broken, or hopeless)--> DISMISSED
"""

from collections.abc import Mapping
from enum import Enum, auto

from tokenleap.engine.scheduling.calibration import DecayedRate, DecodingMode
from tokenleap.engine.scheduling.profile import DrafterProfile, is_hopeless

TRIAL_SHARE = 0.01  # Failed trials may use this share of decoding time.
_HITS_TO_TRUST = 4
_PATIENCE = 6  # A trusted drafter may be left out of this many steps in a row, as it is while lookup is sure.


class State(Enum):
    ON_TRIAL = auto()
    TRUSTED = auto()
    ASLEEP = auto()
    DISMISSED = auto()


class DrafterStatus:
    """Starts from the engine's profile, and then follows this request's text alone."""

    def __init__(self, profile: DrafterProfile, mode: DecodingMode) -> None:
        self.state = State.TRUSTED if profile.proven else State.ON_TRIAL
        self.sleep_seconds = 0.0  # The drafter wakes after this much more decoding.
        if profile.hopeless:  # The sleep carries over, so that many short requests do not each pay for a trial.
            self.state, self.sleep_seconds = State.ASLEEP, profile.sleep_seconds
        self.calibration = profile.calibrations[mode].for_request()
        weight = 6.0 if profile.proven else 2.0
        self._first_choice = DecayedRate(0.93, weight * profile.hit_rate, weight)
        self.just_woken = False  # After waking, the drafter's next pass runs even if it should not pay.
        self.hits = self.tries = 0  # These count the drafter's first choices in this request.
        self._trial_hits, self._trial_seconds = 0, 0.0
        self._steps_declined = 0  # The count starts again whenever the drafter's proposals are scored.

    @property
    def awake(self) -> bool:
        return self.state in (State.ON_TRIAL, State.TRUSTED)

    @property
    def hit_rate(self) -> float:
        """The chance that its next first choice is right."""
        return self._first_choice.hits / self._first_choice.total

    @property
    def hopeless(self) -> bool:
        return is_hopeless(self.hits, self.tries)

    def observe(self, proposals: Mapping[int, float], token: int) -> bool:
        """Scores its confidences for a position where the target picked `token`. Returns whether that was a hit."""
        hit = max(proposals, key=proposals.__getitem__, default=None) == token
        self.calibration.observe(proposals, token)
        self._steps_declined = 0
        self._first_choice.add(hit)
        self.hits, self.tries, self._trial_hits = self.hits + hit, self.tries + 1, self._trial_hits + hit
        if self.state is State.ON_TRIAL and self._trial_hits >= _HITS_TO_TRUST:
            self.state = State.TRUSTED
        return hit

    def charge(self, seconds: float) -> None:
        """The drafter took this long in a step."""
        self._trial_seconds += seconds
        self.just_woken = False

    def decline(self, pass_seconds: float, unmeasured_seconds: float) -> None:
        """Its first pass of a step would not pay.

        It sleeps so long that the failed trial, if this was one, and one more pass are TRIAL_SHARE of the time. The
        time since its cost was last measured counts as slept, so a cost from a busy moment cannot outlast short
        requests.
        """
        self._steps_declined += 1
        if self.state is State.TRUSTED and self._steps_declined <= _PATIENCE:
            return
        wasted = self._trial_seconds if self.state is State.ON_TRIAL else 0.0
        self.state = State.ASLEEP
        self.sleep_seconds = wasted / TRIAL_SHARE + max(pass_seconds / TRIAL_SHARE - unmeasured_seconds, 0.0)

    def elapse(self, seconds: float) -> None:
        """Counts decoding time towards waking.

        The text or the machine's load may have changed during the sleep. So the drafter wakes with half of its
        evidence, and gets one pass to measure both.
        """
        if self.state is not State.ASLEEP:
            return
        self.sleep_seconds = max(self.sleep_seconds - seconds, 0.0)
        if not self.sleep_seconds:
            self.state, self._trial_hits, self._trial_seconds = State.ON_TRIAL, 0, 0.0
            self.calibration.weaken()
            self._first_choice.scale(0.5)
            self.just_woken = True
