"""Building the models that the settings describe."""

from weakref import WeakValueDictionary

from roma_engine.models.command import CommandModel
from roma_engine.models.fallback import WithFallback
from roma_engine.models.health import Address, Health
from roma_engine.models.protocol import Host, Model
from roma_engine.models.provider import ProviderModel
from roma_engine.models.provider.media import MediaModel
from roma_engine.models.settings import MEDIA_PRICES, ModelSettings, provider_of
from roma_engine.models.throttle import Throttle
from roma_server.config.settings import KINDS, ROLES, Shape, merge

MAX_CACHED_MODELS = 128  # Far more than one set of profiles names, so only outdated settings are dropped.


def settings_by_role(shape: Shape) -> dict[str, ModelSettings]:
    """For each role and kind. A kind's unset fields come from executor, and a role's from default."""
    written = {name: table.model_dump(exclude_unset=True) for name, table in shape.models.items()}
    tables = {"default": written.get("default", {})}
    for role in ROLES:
        tables[role] = merge(tables["default"], written.get(role, {}))
    for kind in KINDS:
        tables[kind] = merge(tables["executor"], written.get(kind, {}))
    return {name: ModelSettings(**table) for name, table in tables.items()}


def media_models(shape: Shape) -> dict[str, MediaModel]:
    """The image and speech models that are set. One that shares the default's provider shares its address and key."""
    default = shape.models.get("default", ModelSettings())
    connection = default.model_dump(include={"model", "cli", "command", "api_base", "api_key"}, exclude_unset=True)
    models = {}
    for name in MEDIA_PRICES.keys() & shape.models.keys():
        table = merge(connection, shape.models[name].model_dump(exclude_unset=True))
        models[name] = MediaModel(ModelSettings(**table))
    return models


class Models:
    """Runs with equal settings share one model, and the models of one provider share its rate limit."""

    def __init__(self) -> None:
        self._cache: dict[str, Model] = {}
        """The least recently used comes first."""
        self._throttles: WeakValueDictionary[tuple[object, ...], Throttle] = WeakValueDictionary()
        self._addresses: WeakValueDictionary[tuple[object, ...], Address] = WeakValueDictionary()
        self._healths: WeakValueDictionary[tuple[object, ...], Health] = WeakValueDictionary()

    def get(self, settings: ModelSettings) -> Model | Host:
        if settings.model == "host" and not settings.is_program:
            return Host()
        key = settings.model_dump_json()
        if settings.api_key:  # The JSON has only asterisks for it.
            key += settings.api_key.get_secret_value()
        model = self._cache.pop(key, None) or self._build(settings)
        self._cache[key] = model
        if len(self._cache) > MAX_CACHED_MODELS:
            del self._cache[next(iter(self._cache))]
        return model

    def _build(self, settings: ModelSettings) -> Model:
        model: Model = CommandModel(settings) if settings.is_program else self._provider_model(settings)
        if not settings.fallback:
            return model
        inherited = {"temperature", "max_tokens", "context_tokens", "timeout_seconds", "reasoning_effort"}
        if not settings.is_program and provider_of(settings.fallback) == provider_of(settings.model):
            inherited |= {"api_base", "api_key", "stream", "options"}
        fallback = ModelSettings(model=settings.fallback, **settings.model_dump(include=inherited))
        return WithFallback(model, self._provider_model(fallback))

    def _provider_model(self, settings: ModelSettings) -> ProviderModel:
        provider = (provider_of(settings.model), settings.api_base)
        pace = (settings.rpm, settings.tpm)
        throttle = self._throttles.setdefault((provider, pace), Throttle(*pace))
        address = self._addresses.setdefault(provider, Address())
        # One model of a provider may be overloaded, or one account limited, while the others are served.
        health = self._healths.setdefault((provider, settings.model, settings.api_key), Health(settings.model, address))
        return ProviderModel(settings, throttle, health)
