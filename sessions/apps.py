from django.apps import AppConfig


class SessionsConfig(AppConfig):
    name = "sessions"
    # django.contrib.sessions already has the label "sessions".
    label = "sandboxes"

    def ready(self) -> None:
        from sessions.core import audit, hooks
        from sessions.egress import leases
        from sessions.lifecycle import queue

        audit.authority_changed.connect(leases.try_to_issue)
        hooks.room_changed.connect(queue.hand_on)
