"""Reads `oauth2`, `github_app` and `aws`, which say what the broker makes of a credential's secret."""

from typing import Any

from broker.policy.document import Node
from broker.policy.hosts import parse_url
from broker.policy.model import Aws, GitHubApp, OAuth2
from broker.policy.readers import Reader, choice, count, list_of, map_of, matching, section, string, text

_SET_BY_THE_BROKER = ("grant_type", "client_id", "client_secret", "scope")
_SECRET_KEYS = {"client_secret", "private_key", "secret_access_key", "session_token"}


def _url(value: str) -> str:
    if not (value.isascii() and value.isprintable()) or " " in value or "#" in value:
        raise ValueError("a URL has no space, fragment or letter outside ASCII; percent-encode it")
    parse_url(value)
    return value


def _parameter(name: str) -> str:
    if name in _SET_BY_THE_BROKER:
        raise ValueError(f"the broker sets {name} from the keys beside `parameters`; remove it here")
    return name


def _is_free_of_secrets(node: Node) -> None:
    for name in node.entries().keys() & _SECRET_KEYS:
        raise node.entries()[name][0].invalid(
            "the secret is what `from` reads; remove this key, and name its place there", secret=True
        )


def _provider(kind: type, keys: dict[str, Reader[Any]], *required: str) -> Reader[Any]:
    settings = section(keys, required=required)

    def read(node: Node) -> Any:
        _is_free_of_secrets(node)
        return kind(**settings.read(node))

    return Reader(read, settings.schema)


def url_like(example: str) -> Reader[str]:
    return text(_url, f"write it in full, as in {example}", type="string", examples=[example])


_AWS_NAME = matching(r"[a-z0-9-]{1,64}", "a name that AWS signs with", "write one such as s3 or eu-west-1")
PROVIDERS: dict[str, Reader[Any]] = {
    "oauth2": _provider(
        OAuth2,
        {
            "token_url": url_like("https://login.example.com/oauth2/token").about("It needs no allow rule."),
            "client_id": string,
            "client_auth": choice("basic", "body").about("Where the client's secret goes. Default: basic."),
            "scope": list_of(string),
            "parameters": map_of(text(_parameter), string).about("More form fields, such as audience."),
        },
        "token_url",
        "client_id",
    ).about("The secret is a client secret. The broker mints access tokens with it."),
    "github_app": _provider(
        GitHubApp,
        {
            "app_id": matching(r"[\w.]{1,100}", "an app's id", "give its client ID or its number"),
            "installation_id": count,
            "api_url": url_like("https://github.example.com/api/v3").about("Default: https://api.github.com"),
            "repositories": list_of(
                matching(r"[\w.-]{1,100}", "a repository's name", "write it without its owner"),
                empty="list some, or leave `repositories` out for all of the installation's",
            ),
            "permissions": map_of(string, choice("read", "write", "admin")).about(
                "Default: all of the app's."
            ),
        },
        "app_id",
        "installation_id",
    ).about("The secret is an app's private key. The broker mints installation tokens with it."),
    "aws": _provider(
        Aws,
        {
            "key_id": matching(r"[\w.-]{1,128}", "an access key id", "copy it whole").about(
                "Needed if `from` gives only the secret key, and $AWS_ACCESS_KEY_ID does not apply."
            ),
            "services": list_of(_AWS_NAME, empty="list some, or leave `services` out for all"),
            "regions": list_of(_AWS_NAME, empty="list some, or leave `regions` out for all"),
        },
    ).about("The secret is AWS keys. The broker signs requests again with them."),
}
