"""Connects every receiver of the two hooks, in each process that loads Django."""

from django.conf import settings

from sessions import apps


class SessionsConfig(apps.SessionsConfig):
    def ready(self) -> None:
        # Models cannot be imported before this point.
        from sessions.core import hooks
        from sessions.egress import leases
        from sessions.lifecycle import queue
        from sessions.work import previews

        hooks.room_changed.connect(queue.admit_queued)
        hooks.authority_changed.connect(leases.try_to_issue)
        hooks.authority_changed.connect(previews.revoke_disallowed)
        if settings.CHANNEL_LAYERS:
            from console.common import announcements

            hooks.authority_changed.connect(announcements.announce)
