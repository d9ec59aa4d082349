"""Every setting of a fit. A setting left as None is derived from the system."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from safegym.cbf.tuning import Share
from safegym.errors import one_line, unknown
from safegym.evaluation.settings import Plot, Validation
from safegym.systems.quantities import Count, Fraction, NonNegative, Positive, Seconds, Section, Whole
from safegym.systems.variables import identifier
from safegym.training import limits

Parameters = Annotated[dict[str, Any], pydantic.BeforeValidator(lambda given: {} if given is None else given)]
Hidden = Annotated[tuple[Annotated[Count, Field(le=4096)], ...], Field(min_length=1, max_length=32)]
States = Annotated[Count, Field(le=5 * 10**6)]
Batch = Annotated[Count, Field(le=10**6)]
TREE_METHODS = ("beam", "stochastic_beam", "branch_and_bound")
SearchMethod = Literal["beam", "stochastic_beam", "branch_and_bound", "mppi", "cem", "icem", "random_shooting", "none"]


class Network(Section, frozen=True):
    hidden: Hidden | None = None
    beta: Positive = 10.0
    """The sharpness of the softplus."""
    frequency: Positive = 1.0
    """The scale of the first layer's initial weights."""


class Backup(Section, frozen=True):
    """A filter's backup policy, which is learned by backpropagation through the plant."""

    hidden: Hidden | None = None
    steps: Annotated[Whole, Field(le=10**6)] | None = None
    rollouts: Annotated[Count, Field(le=10**5)] = 256
    """In each step, at most."""
    learning_rate: Positive = 0.01


class Search(Section, frozen=True):
    """The first labels: for each state, the best least c that a search over controls finds."""

    method: SearchMethod = "beam"
    labels: States | None = None
    width: Annotated[Count, Field(le=20_000)] = 8
    """The paths kept at each level, or the sequences sampled in each iteration."""
    steps: Annotated[Count, Field(le=10**4)] | None = None
    step: Seconds | None = None
    """The seconds of one Euler step."""
    lookahead: NonNegative | None = None
    """Paths are ranked by their least c so far plus c this many seconds ahead; 0 is the paper's ranking."""
    temperature: Positive = 0.05
    """Of the stochastic beam, in the units of c."""
    passes: Annotated[Count, Field(le=100)] = 2
    """Of branch and bound."""
    iterations: Annotated[Count, Field(le=1000)] = 5
    """Of the sampling methods."""
    sigma: Positive = 0.35
    """The sampling methods' noise, as a share of each control's largest magnitude."""
    grid: bool = False
    """Place the labelled states on a regular grid, not at random."""


class Train(Section, frozen=True):
    """Fitting the network to the search's labels and the PDE."""

    steps: Annotated[Whole, Field(le=10**7)] = 500
    batch: Batch | Literal["full"] = 512
    optimizer: Literal["soap", "adam"] = "soap"
    learning_rate: Positive = 3e-3
    drop_at: Count | None = None
    """The step at which the rate drops tenfold, as in the paper. Otherwise it warms up, then decays linearly."""
    loss: Literal["robust", "squared"] = "robust"
    """"squared" is the paper's; "robust" is a Huber loss that concentrates on V near zero."""
    focus: Positive | None = None
    """By the end, the robust loss and the sampling concentrate within this share of c's mean from V = 0."""
    sign_weight: Fraction = 0.25
    """The share of the robust loss that only asks for the right sign."""
    caution: Positive | None = None
    """A further weight on overestimates of V in the robust loss."""
    weight_decay: NonNegative | None = None
    """Of the hidden layers, with the soap optimizer."""
    pde_weight: Fraction | Literal["norm"] = 0.1
    """λ in λ·PDE + (1 − λ)·data. "norm" divides each by its first value."""
    pde_states: States = 50_000
    pde_grid: bool = False
    pde_batch: Batch = 256


class Refine(Section, frozen=True):
    """Policy iteration: label states by following the network's own policy, train on them, and repeat."""

    rounds: Annotated[Whole, Field(le=10**5)] | None = None
    rollouts: Annotated[Count, Field(le=500_000)] | None = None
    steps: Annotated[Count, Field(le=10**7)] | None = None
    """Training steps in each round."""
    batch: Batch = 1024
    step: Seconds | None = None
    """For a maximal CBF, the seconds of one Euler step of a rollout. A filter's rollouts use its control period."""
    pull: NonNegative | None = None
    """How strongly a filter's backup is drawn away from the boundary, beside keeping clear of it."""
    revisits: Share | None = None
    """The share of a round's starts that lie next to the last round's errors."""
    false_safe_cost: Positive | None = None
    """The final level gives up this much safe volume to remove one of false-safe volume."""


class Recipe(Section, frozen=True):
    env: str | None = None
    """A built-in name, a Gymnasium id, or file.py:Class."""
    params: Parameters = Field(default_factory=dict)
    """The system's parameters."""
    seed: Annotated[Whole, Field(lt=2**63)] = 0
    maximal: bool = False
    """Learn the largest safe set, rather than one made for filtering."""
    sharp: bool = False
    """For a maximal fit: favour an exact edge over a smooth policy. It harms an unstable plant, whose V jumps."""
    dt: Seconds | None = None
    """The control period."""
    horizon: Seconds | None = None
    """The seconds for which a state must stay safe to count as safe. A filter looks further if its backup needs to."""
    promise: Literal["forever", "horizon"] = "forever"
    """For how long a filter keeps an admitted state safe. "horizon" suits a plant that must run out of something."""
    reserve: Share | None = None
    """The share of the control range that labels and the backup leave unused."""
    network: Network = Network()
    backup: Backup = Backup()
    search: Search = Search()
    train: Train = Train()
    refine: Refine = Refine()
    validation: Validation = Validation()
    plot: Plot = Plot()

    @classmethod
    def _misplaced(cls, key: Any, context: dict[str, Any]) -> str:
        parameters = context.get("parameters")
        if identifier(str(key)) in (parameters or ()):
            return f"unknown key {key!r}; did you mean 'params.{key}'?"
        sections = {name: field.default for name, field in cls.model_fields.items()}
        if homes := [
            f"'{name}.{key}'" for name, kind in sections.items() if isinstance(kind, Section) and key in dict(kind)
        ]:
            return f"unknown key {key!r}; did you mean {' or '.join(homes)}?"
        hint = f" (a parameter of the system is given as params.{key})" if parameters is None else ""
        return unknown("key", key, cls.model_fields) + hint

    @pydantic.model_validator(mode="after")
    def _can_be_run(self, info: pydantic.ValidationInfo) -> Self:
        if not (info.context or {}).get("whole", True):
            return self
        if self.promise == "horizon" and (self.horizon is None or self.maximal):
            raise ValueError('promise="horizon" is for a filter, and needs the horizon: the seconds to be promised')
        if self.search.method == "none" and self.train.pde_weight == 0:
            raise ValueError("search.method is none and train.pde_weight is 0, so nothing trains; set one of them")
        if self.refine.rounds == 0 and self.train.steps == 0:
            raise ValueError("train.steps and refine.rounds are both 0, so nothing trains; set one of them")
        limits.require_within(self)
        return self

    def filled(self, **derived: Any) -> Self:
        """A copy in which each None takes its value from `derived`; a dict there fills a section."""
        settings = self.model_dump()
        for key, value in derived.items():
            target, values = (settings[key], value) if isinstance(value, dict) else (settings, {key: value})
            target.update({name: new for name, new in values.items() if target[name] is None})
        try:
            return self.model_validate(settings)
        except pydantic.ValidationError as error:
            raise ValueError(one_line(error)) from None
