"""The JSON that each chat service's incoming webhook takes. In all of them a message stays plain text."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

from ._alerts import slack_text, without_mentions

Format = Literal["slack", "discord", "google_chat", "teams", "json"]

_FORMAT_BY_DOMAIN: dict[str, Format] = {
    "hooks.slack.com": "slack",
    "hooks.slack-gov.com": "slack",
    "discord.com": "discord",
    "discordapp.com": "discord",
    "chat.googleapis.com": "google_chat",
    "logic.azure.com": "teams",
    "logic.azure.us": "teams",
    "api.powerplatform.com": "teams",
    "webhook.office.com": "teams",
}
_DISCORD_CHARACTERS = 2000
_DISCORD_SUPPRESS_EMBEDS = 1 << 2


def format_for(url: str) -> Format:
    """Tell the service from the address's host. Any other host gets "json"."""
    parts = urlsplit(url)
    host = f".{(parts.hostname or '').rstrip('.')}"
    found = next((name for domain, name in _FORMAT_BY_DOMAIN.items() if host.endswith(f".{domain}")), None)
    if found == "discord" and parts.path.rstrip("/").endswith("/slack"):
        return "slack"
    # A Slack workflow, unlike an incoming webhook, takes whatever variables its author has named.
    if found is None or (found == "slack" and not parts.path.startswith("/services/")):
        return "json"
    return found


def body_for(service: Format, text: str, facts: Mapping[str, Any]) -> dict[str, Any]:
    """Give the JSON body in which a service takes `text`.

    `facts` go only to a service of the user's own, since some of the others refuse unknown fields.
    """
    return {**_slack(text), **facts} if service == "json" else _BODIES[service](text)


def _slack(text: str) -> dict[str, Any]:
    return {"text": slack_text(text), "mrkdwn": False, "unfurl_links": False}


def _discord(text: str) -> dict[str, Any]:
    content = without_mentions(re.sub(r"[\\*_~`|<>\[\]]", r"\\\g<0>", text))
    return {
        "content": content[:_DISCORD_CHARACTERS],
        "allowed_mentions": {"parse": []},
        "flags": _DISCORD_SUPPRESS_EMBEDS,
    }


def _google_chat(text: str) -> dict[str, Any]:
    # Mentions and links go between angle brackets, for which a text message has no escape.
    brackets = "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}"
    return {"text": text.translate(str.maketrans("<>", brackets))}


def _teams(text: str) -> dict[str, Any]:
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        # A TextRun, unlike a TextBlock, is not read as Markdown.
        "body": [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None}
    return {"type": "message", "attachments": [{**attachment, "content": card}]}


_BODIES: dict[str, Callable[[str], dict[str, Any]]] = {
    "slack": _slack,
    "discord": _discord,
    "google_chat": _google_chat,
    "teams": _teams,
}
