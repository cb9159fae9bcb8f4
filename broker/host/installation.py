"""Gives a sandbox its one grant, and from then on each change to the base policy's secrets."""

import asyncio
import contextlib

from broker.codes import Code, Denial
from broker.host.base_secrets import BaseSecrets, Subscription
from broker.host.grants import Grant
from broker.host.issuer import Issuer
from broker.host.sandbox import Sandbox
from broker.host.workers import ANSWER_SECONDS, Worker


def expect_no_grant(sandbox: Sandbox) -> None:
    if sandbox.execution_id is not None:
        raise Denial(Code.ALREADY_INVOKED, "the sandbox has had its grant")
    _expect_waiting(sandbox)


def _expect_waiting(sandbox: Sandbox) -> None:
    if sandbox.state == "crashed":
        raise Denial(Code.GRANT_INSTALL_FAILED, "the sandbox's worker has crashed", lasting=True)
    if sandbox.state != "waiting":
        raise Denial(Code.CANCELLED, "the sandbox has been cancelled")


async def _redeem(sandbox: Sandbox, grant_id: str, issuer: Issuer) -> Grant:
    try:
        grant = await issuer.redeem(grant_id)
    except Denial as denial:
        if denial.code in (Code.GRANT_TIMEOUT, Code.GRANT_STORE_UNAVAILABLE):
            sandbox.doubtful_grants.add(grant_id)
            denial.reason += "; if the grant is then unavailable, it was spent, so issue another"
        raise
    sandbox.doubtful_grants.discard(grant_id)
    if grant.artifact:
        raise Denial(Code.INVOCATION_BINDING_MISMATCH, "the grant is for an extension, and not for any guest")
    return grant


async def hand_over(
    sandbox: Sandbox, given: Grant | str, addon: object, secrets: BaseSecrets, issuer: Issuer
) -> None:
    """`given` is a grant or its id. Call while holding `sandbox.changing`."""
    with contextlib.ExitStack() as stack:
        subscription = stack.enter_context(contextlib.closing(secrets.subscribe()))
        from_base = await subscription.first()
        grant = await _redeem(sandbox, given, issuer) if isinstance(given, str) else given
        _expect_waiting(sandbox)
        try:
            variables = await sandbox.worker.ask(
                ANSWER_SECONDS, "install", grant, secrets.base, *from_base, addon
            )
        except OSError:
            raise Denial(
                Code.GRANT_INSTALL_FAILED, "the worker ended or did not answer", lasting=True
            ) from None
        if secrets.base.credentials:
            stack.pop_all()
            passing_on = sandbox.while_it_lives(_pass_on(subscription, sandbox.worker))
            passing_on.add_done_callback(lambda _: subscription.close())
    sandbox.execution_id = grant.execution_id
    _expect_waiting(sandbox)
    sandbox.state, sandbox.environment = "ready", sandbox.environment | variables


async def _pass_on(subscription: Subscription, worker: Worker) -> None:
    with contextlib.suppress(OSError):
        while await subscription.changed.wait():
            subscription.changed.clear()
            while subscription.changes:
                name, reading = subscription.changes.popitem()
                news = reading.reason if isinstance(reading, Denial) else reading
                await asyncio.shield(worker.ask(ANSWER_SECONDS, "rotate", name, news))
