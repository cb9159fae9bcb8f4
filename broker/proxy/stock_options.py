"""mitmproxy's options, as the chain needs them."""

from mitmproxy.exceptions import OptionsError
from mitmproxy.optmanager import OptManager

from broker.policy.addresses import all_loopback

# Set at start, and refused if changed afterwards.
_REQUIRED = {
    "connection_strategy": "lazy",
    "upstream_cert": False,
    "rawtcp": False,
    "http3": False,
    "onboarding": False,
    "validate_inbound_headers": True,
}
# Set at start unless the user chose otherwise. The console would print what the sandbox sent, unmasked.
_PREFERRED = {
    "listen_host": "127.0.0.1",
    "body_size_limit": "1g",
    "flow_detail": 0,
    "termlog_verbosity": "warn",
}

_UNINSPECTED = "it would pass traffic that the chain cannot inspect"
_BYPASSED = "it acts outside the chain; load an addon with egress_addons instead"
_OWN_CONNECTIONS = "the broker makes upstream connections itself, as the policy's `network` section says"
_REFUSED = {
    **dict.fromkeys(("emudhra", "emudhra_old"), "it signs with a key that is known to be compromised"),
    **dict.fromkeys(
        ("allow_hosts", "ignore_hosts", "tcp_hosts", "udp_hosts", "stream_large_bodies"), _UNINSPECTED
    ),
    **dict.fromkeys(("map_remote", "map_local", "modify_headers", "modify_body", "block_list"), _BYPASSED),
    **dict.fromkeys(("stickyauth", "stickycookie", "server_replay", "client_replay", "intercept"), _BYPASSED),
    **dict.fromkeys(("ssl_insecure", "ssl_verify_upstream_trusted_ca", "client_certs"), _OWN_CONNECTIONS),
    **dict.fromkeys(
        ("ssl_verify_upstream_trusted_confdir", "upstream_auth", "connect_addr"), _OWN_CONNECTIONS
    ),
    "proxyauth": "it keeps the password on every flow; `egress-broker serve` takes a token",
}


def make_safe(options: OptManager) -> None:
    preferred = {
        name: value for name, value in _PREFERRED.items() if name in options and not options.has_changed(name)
    }
    options.update(**_REQUIRED, **preferred)


def check(options: OptManager) -> None:
    for name, why in _REFUSED.items():
        if name in options and getattr(options, name):
            raise OptionsError(f"the option {name} cannot be used: {why}")
    for name, value in _REQUIRED.items():
        if getattr(options, name) != value:
            raise OptionsError(f"the option {name} must stay {value}")
    if list(options.mode) != ["regular"]:
        raise OptionsError("only the regular proxy mode can be policed; choose a port with --listen-port")
    if len(options.scripts) != 1:
        raise OptionsError(f"another script cannot be used: {_BYPASSED}")
    if options.listen_host != "localhost" and not all_loopback([options.listen_host]):
        raise OptionsError("this host listens on loopback only; `egress-broker serve` can listen elsewhere")
