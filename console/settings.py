"""Django's settings. Operators set STOCKADE_* variables instead: see docs/configuration.md."""

import hashlib
import logging
from pathlib import Path
from urllib.parse import urlsplit

from console.common import environment, logs, preview_domain, services, sign_in_settings
from runtimes import drivers
from runtimes.base.layout import Layout

LAYOUT = Layout.from_environment()
LAYOUT.data.mkdir(mode=0o700, parents=True, exist_ok=True)

# A wheel carries templates and static files inside this package; a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parent
_ASSETS = _PACKAGE.parent if (_PACKAGE.parent / "manage.py").exists() else _PACKAGE

DEBUG = False
SECRET_KEY = environment.generated_key(
    services.key_file("STOCKADE_SECRET_KEY_FILE", LAYOUT.data / "secret.key")
)

PUBLIC_URL = environment.public_url()
_PUBLIC = urlsplit(PUBLIC_URL)
_PUBLIC_HOST = f"[{_PUBLIC.hostname}]" if ":" in str(_PUBLIC.hostname) else str(_PUBLIC.hostname)
ALLOWED_HOSTS = [_PUBLIC_HOST, "127.0.0.1", "localhost", "[::1]"]
CSRF_TRUSTED_ORIGINS = [PUBLIC_URL]
PREVIEW_URL = preview_domain.preview_url(PUBLIC_URL)

# Browsers share cookies between ports, so installations on one host would sign each other out.
_INSTALLATION = hashlib.sha256(SECRET_KEY.encode()).hexdigest()[:8]
SESSION_COOKIE_NAME = f"stockade_{_INSTALLATION}"
CSRF_COOKIE_NAME = f"stockade_csrf_{_INSTALLATION}"
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = _PUBLIC.scheme == "https"
CSRF_COOKIE_HTTPONLY = True
CSRF_FAILURE_VIEW = "console.pages.signin.csrf_failure"
BROWSER_COOKIE_NAME = f"stockade_browser_{_INSTALLATION}"
# Sends no path, which may be a secret link. "no-referrer" would blank the Origin that CSRF checks need.
SECURE_REFERRER_POLICY = "strict-origin"
# How many proxies in front of web each add an address to X-Forwarded-For.
PROXY_HOPS = environment.number("STOCKADE_PROXY_HOPS", int(_PUBLIC.scheme == "https"), least=0)
if _PUBLIC.scheme == "https":
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_HSTS_SECONDS = environment.number("STOCKADE_HSTS_SECONDS", 365 * 24 * 3600, least=0)
    SILENCED_SYSTEM_CHECKS = [
        # HSTS for subdomains, and preloading, which requires it, would bind hosts that are not Stockade's.
        "security.W005",
        "security.W021",
        # The proxy redirects to HTTPS. What reaches web as plain HTTP is a scraper or a harness on loopback,
        # or a proxy that sends no X-Forwarded-Proto, which a redirect would send round in a circle.
        "security.W008",
    ]

REQUESTS_PER_MINUTE = environment.number("STOCKADE_REQUESTS_PER_MINUTE", 60_000)
MAX_OPEN_REQUESTS = environment.number("STOCKADE_MAX_OPEN_REQUESTS", 512, least=8)
METRICS_TOKEN = environment.secret("STOCKADE_METRICS_TOKEN")

MAX_BODY_BYTES = 2 * 1024 * 1024
# For the routes that take a command: it may have 4 MiB, and JSON may spend six bytes on each.
MAX_COMMAND_BODY_BYTES = MAX_BODY_BYTES + 6 * 4 * 1024 * 1024
DATA_UPLOAD_MAX_MEMORY_SIZE = MAX_COMMAND_BODY_BYTES
MAX_UPLOAD_BYTES = environment.number("STOCKADE_MAX_UPLOAD_MB", 4096) * 1024 * 1024

RUNTIMES = drivers.enabled()
CREDENTIAL_KEY_FILE = services.key_file("STOCKADE_KEY_FILE", LAYOUT.data / "credentials.key")
RETENTION_DAYS = environment.number("STOCKADE_RETENTION_DAYS", 90)
MAX_PUBLISHED_FILES = environment.number("STOCKADE_MAX_PUBLISHED_FILES", 20_000)
MAX_PUBLISHED_BYTES = environment.number("STOCKADE_MAX_PUBLISHED_MB", 10 * 1024) * 1024 * 1024
# With one worker, the rest of its threads stay free for the reconciler and renewals.
MAX_IMPORTS = environment.number("STOCKADE_MAX_IMPORTS", 4)
LEASE_SECONDS = environment.number("STOCKADE_LEASE_SECONDS", 30, least=3)

SPARES = environment.number("STOCKADE_SPARES", 2, least=0)
MAX_SPARES = environment.number("STOCKADE_MAX_SPARES", 16, least=0)
COMPRESS_AFTER_SECONDS = environment.number("STOCKADE_COMPRESS_AFTER_SECONDS", 3600)
STORE_SECONDS = environment.number("STOCKADE_STORE_SECONDS", 900)
# For each node.
MAX_STORES = environment.number("STOCKADE_MAX_STORES", 4)
CACHE_MB = environment.number("STOCKADE_CACHE_MB", 1024**3, least=0)
CACHE_FREE_PERCENT = environment.number("STOCKADE_CACHE_FREE_PERCENT", 10, least=0)
IDLE_SECONDS = environment.number("STOCKADE_IDLE_SECONDS", 300)
SNAPSHOT_RETRY_SECONDS = environment.number("STOCKADE_SNAPSHOT_RETRY_SECONDS", 60)
MAX_LIMITS = {
    "cpus": environment.number("STOCKADE_MAX_CPUS", 16),
    "memory_mb": environment.number("STOCKADE_MAX_MEMORY_MB", 16 * 1024),
    "disk_mb": environment.number("STOCKADE_MAX_DISK_MB", 100 * 1024),
    "processes": environment.number("STOCKADE_MAX_PROCESSES", 4096),
    "output_mb": environment.number("STOCKADE_MAX_OUTPUT_MB", 1024),
    "gpus": environment.number("STOCKADE_MAX_GPUS", 8, least=0),
}

# The host's capacity. Zero CPUs or memory means what the node detects.
CAPACITY = {
    "max_running": environment.number("STOCKADE_MAX_RUNNING", 256),
    "cpus": environment.number("STOCKADE_CAPACITY_CPUS", 0, least=0),
    "memory_mb": environment.number("STOCKADE_CAPACITY_MEMORY_MB", 0, least=0),
}
MIN_FREE_DISK_MB = environment.number("STOCKADE_MIN_FREE_DISK_MB", 512, least=0)
CROWDED_IDLE_SECONDS = environment.number("STOCKADE_CROWDED_IDLE_SECONDS", 10)
MIN_RUN_SECONDS = environment.number("STOCKADE_MIN_RUN_SECONDS", 15)

INSTALLED_APPS = [
    "django.contrib.admin.apps.SimpleAdminConfig",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "guardian",
    "ninja",
    "console.receivers.SessionsConfig",
]

MIDDLEWARE = [
    "console.common.traffic.observe",
    "console.common.middleware.guard_responses",
    "django.middleware.security.SecurityMiddleware",
    "console.pages.submissions.keep_responses",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
APPEND_SLASH = False
ROOT_URLCONF = "console.urls"

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_ASSETS / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "console.pages.sign_in_methods.context",
            ],
            "builtins": ["django.templatetags.static", "console.pages.filters"],
        },
    }
]
STATIC_URL = "/static/"
STATICFILES_DIRS = [_ASSETS / "static"]

DATABASES = {"default": services.database(LAYOUT)}
NODE_ADDRESS = services.node_address(LAYOUT)
NODE_POOL = services.node_pool()
HAS_BUCKET = services.is_set(services.STORAGE)
REDIS_URL = services.redis_url()
CHANNEL_LAYERS = services.channel_layers()
STORAGES = {
    "blobs": services.blob_storage(LAYOUT),
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

AUTH_USER_MODEL = "sandboxes.User"
AUTHENTICATION_BACKENDS = [
    "django.contrib.auth.backends.ModelBackend",
    "guardian.backends.ObjectPermissionBackend",
]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
ANONYMOUS_USER_NAME = None
LOGIN_URL = "/login"
OIDC = sign_in_settings.oidc()
PASSWORDS = sign_in_settings.passwords()

USE_I18N = False
USE_TZ = True
TIME_ZONE = "UTC"

LOGGING = logs.configuration()
logging.captureWarnings(True)
