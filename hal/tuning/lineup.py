"""Which backends take part in a search, on which device, and what each offers."""

from collections.abc import Mapping, Sequence

from hal.config import registry
from hal.config.backend import REFERENCE
from hal.config.context import Context
from hal.errors import BackendUnavailableError, Error, UnsupportedError
from hal.model import Model
from hal.plugin.tuning import Recipe, Variant
from hal.tuning.candidate import Attempt
from hal.tuning.target import Target, rank

Offers = Mapping[str, Sequence[Variant | Recipe]]
"""By backend, with the baseline's first."""


class Lineup:
    def __init__(
        self, model: Model, backend: str | None, context: Context, embeddable: bool
    ) -> None:
        self._model, self._context = model, context
        self.skipped: list[Attempt] = []
        usable = self._usable(backend)
        self.device = min((each.kind for each in usable.values()), key=lambda k: rank(k, context))
        self.targets = {name: each for name, each in usable.items() if each.kind == self.device}
        """By backend, with the default first."""
        self.skipped += [
            Attempt(name, verdict=f"not tried: it would run on the {each.kind}")
            for name, each in usable.items()
            if name not in self.targets
        ]
        # A derived model has other nodes than those that `force_unsupported` names.
        self._derives = self.device == "cpu" and not (embeddable or context.force_unsupported)

    def _usable(self, backend: str | None) -> dict[str, Target]:
        targets, errors = {}, []
        names = sorted(registry.names(), key=lambda name: name != REFERENCE)
        for name in [backend] if backend else names:
            try:
                if self._model.format not in registry.plugin(name).backend.formats:
                    raise UnsupportedError(f"{name} doesn't take .{self._model.format} models")
                targets[name] = Target.of(name, self._context)
            except Error as error:
                if backend:
                    raise
                errors.append(error)
                self.skipped.append(Attempt(name, verdict=f"unavailable: {error}"))
        if not targets:
            missing = any(isinstance(error, BackendUnavailableError) for error in errors)
            causes = "\n".join(map(str, errors))
            raise (BackendUnavailableError if missing else UnsupportedError)(causes)
        return targets

    def _offered(self, target: Target, one_shape: bool) -> list[Variant | Recipe]:
        offered = target.offers(self._model, self._context.tuning_level, one_shape)
        return [offer for offer in offered if self._derives or isinstance(offer, Variant)]

    def offers(self, one_shape: bool) -> Offers:
        offers: dict[str, Sequence[Variant | Recipe]] = {}
        for name, target in self.targets.items():
            try:
                offers[name] = self._offered(target, one_shape)
            except Exception as error:  # A broken plugin harms no other.
                if offers:
                    self.skipped.append(Attempt(name, verdict=f"not tried: {error}"))
                else:
                    offers[name] = ()
        return offers

    def recipes(self, offers: Offers) -> list[tuple[str, Recipe]]:
        """Each with the backend that carries it out, which need not be one that is searched."""
        found = [(name, x) for name in offers for x in offers[name] if isinstance(x, Recipe)]
        if self._derives and REFERENCE not in offers and self._model.format == "onnx":
            lender = Target.of(REFERENCE, self._context.without("devices", "vendor"))
            lent = self._offered(lender, one_shape=False)
            found += [(REFERENCE, x) for x in lent if isinstance(x, Recipe) and x.portable]
        return found
