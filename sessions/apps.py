from django.apps import AppConfig


class SessionsConfig(AppConfig):
    name = "sessions"
    # django.contrib.sessions already has the label "sessions".
    label = "sandboxes"

    def ready(self) -> None:
        from sessions import audit, leases, queue, signals

        audit.authority_changed.connect(leases.try_to_issue)
        signals.room_changed.connect(queue.hand_on)
