"""The environment that points a client at the broker. It holds placeholders, and never a secret."""

from pathlib import PurePosixPath
from urllib.parse import quote, urlsplit

from broker.credentials.aws import SECRET_KEY_STAND_IN
from broker.policy.model import Aws, Policy

JAVA_TRUST_STORE = "ca.p12"

_PROXY = "HTTPS_PROXY https_proxy HTTP_PROXY http_proxy npm_config_proxy npm_config_https_proxy"
_CA = """SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS
    npm_config_cafile DENO_CERT CARGO_HTTP_CAINFO AWS_CA_BUNDLE GRPC_DEFAULT_SSL_ROOTS_FILE_PATH
    HTTPLIB2_CA_CERTS CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE NIX_SSL_CERT_FILE"""


def url_with_token(url: str, token: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme != "http" or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise ValueError("a proxy's URL is http://HOST:PORT") from None
    if token and not parts.username:
        return parts._replace(netloc=f"sandbox:{quote(token, safe='')}@{parts.netloc}").geturl()
    return url


def client_environment(
    policy: Policy, proxy_url: str, ca_path: str, *, own_loopback: bool = False
) -> dict[str, str]:
    return proxy_variables(proxy_url, ca_path, own_loopback=own_loopback) | placeholder_variables(policy)


def placeholder_variables(policy: Policy) -> dict[str, str]:
    variables = {name: found.shown_as for found in policy.credentials.values() for name in found.env}
    for found in policy.credentials.values():
        if isinstance(found.provider, Aws):  # an SDK wants a secret key beside each key id
            ids = [name for name in found.env if name.endswith("ACCESS_KEY_ID")]
            names = [name.replace("ACCESS_KEY_ID", "SECRET_ACCESS_KEY") for name in ids]
            variables |= dict.fromkeys(names, SECRET_KEY_STAND_IN)
    return variables


def proxy_variables(proxy_url: str, ca_path: str, *, own_loopback: bool = False) -> dict[str, str]:
    """With `own_loopback`, the client has a localhost of its own, and reaches it directly."""
    proxy = urlsplit(proxy_url)
    java = {
        **dict.fromkeys(("http.proxyHost", "https.proxyHost"), proxy.hostname),
        **dict.fromkeys(("http.proxyPort", "https.proxyPort"), proxy.port or 80),
        "http.nonProxyHosts": "localhost|*.localhost|127.*|[::1]" if own_loopback else "",
        "javax.net.ssl.trustStore": PurePosixPath(ca_path).with_name(JAVA_TRUST_STORE),
    }
    return {
        **dict.fromkeys(_PROXY.split(), proxy_url),
        **dict.fromkeys(
            ("NO_PROXY", "no_proxy"), "localhost,.localhost,127.0.0.1,::1,0.0.0.0" if own_loopback else ""
        ),
        "NODE_USE_ENV_PROXY": "1",
        **dict.fromkeys(_CA.split(), ca_path),
        "JAVA_TOOL_OPTIONS": " ".join(
            f'-D{key}="{value}"' if " " in str(value) else f"-D{key}={value}" for key, value in java.items()
        ),
    }
