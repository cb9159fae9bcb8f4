"""The control API's OpenAPI document, made from its routes and bodies."""

from collections.abc import Sequence
from typing import Any

import msgspec

from broker.host.api import GRANT_ROUTES, SANDBOX_ROUTES, Route
from broker.host.messages import Failure

_ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}


def _content(kind: type) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}}


def _operation(route: Route) -> dict[str, Any]:
    responses = {
        str(route.status): {"description": "Done.", **_content(route.answer)},
        "default": {
            "description": "A failure, with its code in `error`.",
            **_content(route.answer if route.render else Failure),
        },
    }
    operation: dict[str, Any] = {
        "operationId": route.action,
        "summary": route.summary,
        "responses": responses,
    }
    operation |= {"parameters": [_ID]} if "{id}" in route.path else {}
    return operation | ({"requestBody": {"required": True, **_content(route.body)}} if route.body else {})


def document(of_layer: Sequence[Route]) -> dict[str, Any]:
    routes = [*SANDBOX_ROUTES, *GRANT_ROUTES, *of_layer]
    kinds = [Failure, *(kind for route in routes for kind in (route.body, route.answer) if kind)]
    _, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route)
    token = {"type": "http", "scheme": "bearer", "description": "Required on TCP."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "egress-broker control API", "version": "1"},
        "security": [{}, {"token": []}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": token}},
    }
