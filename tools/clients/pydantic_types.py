"""Every built-in type of Pydantic 2 that has a JSON schema, each as the one member of a model."""

import collections
import collections.abc as abc
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import re
import uuid
import zoneinfo
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, Field, RootModel, create_model
from typing_extensions import TypedDict


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    child: "Tree | None" = Field(description="The next one")


class Pair(NamedTuple):
    name: str
    size: int


class Row(TypedDict, total=False):
    name: str


@dataclasses.dataclass
class Point:
    x: float


NAMED_BY_PYDANTIC = """
    StrictStr StrictBool StrictBytes StrictInt StrictFloat PositiveInt NegativeInt NonNegativeInt
    NonPositiveInt PositiveFloat NegativeFloat NonNegativeFloat NonPositiveFloat FiniteFloat
    UUID1 UUID3 UUID4 UUID5 UUID6 UUID7 UUID8 FilePath DirectoryPath NewPath SocketPath ImportString
    Json JsonValue SecretStr SecretBytes PaymentCardNumber ByteSize PastDate FutureDate PastDatetime
    FutureDatetime AwareDatetime NaiveDatetime Base64Bytes Base64Str Base64UrlBytes Base64UrlStr
    AnyUrl AnyHttpUrl HttpUrl FileUrl FtpUrl WebsocketUrl AnyWebsocketUrl EmailStr NameEmail
    IPvAnyAddress IPvAnyInterface IPvAnyNetwork PostgresDsn CockroachDsn AmqpDsn RedisDsn MongoDsn
    KafkaDsn NatsDsn MySQLDsn MariaDBDsn ClickHouseDsn SnowflakeDsn
"""

PLAIN: list[Any] = [
    *(bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict, object),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, zoneinfo.ZoneInfo),
    *(decimal.Decimal, fractions.Fraction, uuid.UUID, pathlib.Path, pathlib.PurePath, re.Pattern),
    *(ipaddress.IPv4Address, ipaddress.IPv4Interface, ipaddress.IPv4Network),
    *(ipaddress.IPv6Address, ipaddress.IPv6Interface, ipaddress.IPv6Network),
    *(Colour, Level, Cat, Tree, Pair, Row, Point),
]

TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in PLAIN},
    **{name: getattr(pydantic, name) for name in NAMED_BY_PYDANTIC.split()},
    "None": None,
    "Any": Any,
    "Literal": Literal["a", 1, True, None],
    "Optional": int | None,
    "Union": int | str | Cat,
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "union by function": Annotated[
        Annotated[Cat, pydantic.Tag("cat")] | Annotated[Dog, pydantic.Tag("dog")],
        pydantic.Discriminator(lambda pet: pet["kind"]),
    ],
    "RootModel": RootModel[list[int]],
    "list[int]": list[int],
    "tuple[int, str]": tuple[int, str],
    "tuple[int, ...]": tuple[int, ...],
    "tuple[()]": tuple[()],
    "set[str]": set[str],
    "frozenset[int]": frozenset[int],
    "deque[int]": collections.deque[int],
    "Sequence[int]": abc.Sequence[int],
    "Iterable[int]": abc.Iterable[int],
    "Hashable": abc.Hashable,
    "Mapping[str, int]": abc.Mapping[str, int],
    "OrderedDict[str, int]": collections.OrderedDict[str, int],
    "defaultdict[str, int]": collections.defaultdict[str, int],
    "Counter[str]": collections.Counter[str],
    "dict[int, bool]": dict[int, bool],
    "dict[Colour, int]": dict[Colour, int],
    "dict[Literal, int]": dict[Literal["a", "b"], int],
    "dict[UUID, int]": dict[uuid.UUID, int],
    "dict[date, int]": dict[datetime.date, int],
    "dict[Path, int]": dict[pathlib.Path, int],
    "dict[pattern, int]": dict[Annotated[str, Field(pattern=r"^k\d$")], int],
    "dict[length, int]": dict[Annotated[str, Field(min_length=2, max_length=4)], int],
    "dict[pattern and length, int]": dict[Annotated[str, Field(pattern="^k", max_length=4)], int],
    "bounded dict": Annotated[dict[str, int], Field(min_length=1, max_length=2)],
    "Secret[int]": pydantic.Secret[int],
    "Json[list[int]]": pydantic.Json[list[int]],
    "conint": pydantic.conint(gt=0, le=100, multiple_of=5),
    "conint of 64 bits": pydantic.conint(ge=-(2**63), le=2**63 - 1),
    "confloat": pydantic.confloat(ge=0, lt=1, multiple_of=0.25),
    "condecimal": pydantic.condecimal(gt=0, max_digits=5, decimal_places=2),
    "constr": pydantic.constr(min_length=2, max_length=8, pattern="^[a-z]+$"),
    "conbytes": pydantic.conbytes(max_length=4),
    "conlist": pydantic.conlist(int, min_length=1, max_length=3),
    "conset": pydantic.conset(int, min_length=1, max_length=3),
    "confrozenset": pydantic.confrozenset(int, max_length=3),
    "condate": pydantic.condate(gt=datetime.date(1900, 1, 1)),
}

MODELS: dict[str, type[BaseModel]] = {
    f"pydantic {name}": create_model("Answer", value=(kind, ...)) for name, kind in TYPES.items()
}
