"""Who may do what: identity, grants, approvals, limits and the audit."""

import hashlib
import os
import secrets
from functools import cached_property

from toolbus.app.operations import Standing
from toolbus.app.part import Part
from toolbus.protocol.endpoint import OWNER, Caller

CLIENT = Caller("client", ("client",))  # May use every tool, and administer nothing.


class Governance(Part):
    challenge = b"Bearer"

    @cached_property
    def client_token(self) -> str:
        """For the snippet that clients are given."""
        return self.node.state.secret("client.token")

    @cached_property
    def run_token(self) -> str:
        """The owner's, for this process alone. The run file holds it."""
        return secrets.token_urlsafe(32)

    @cached_property
    def holders(self) -> dict[bytes, Caller]:
        owner = os.environ.get("TOOLBUS_TOKEN") or self.node.state.secret("owner.token")
        tokens = {self.client_token: CLIENT, owner: OWNER, self.run_token: OWNER}
        return {hashlib.sha256(token.encode()).digest(): caller for token, caller in tokens.items()}

    async def verify(self, token: str) -> Caller | None:
        return self.holders.get(hashlib.sha256(token.encode()).digest())

    def stands(self, caller: Caller, needs: Standing) -> bool:
        return needs == "anyone" or caller == OWNER
