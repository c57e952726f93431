"""The addresses of reviews, artifacts, publications and jobs."""

from django.urls import path

from console.pages import artifacts, jobs, publications, reviews

urlpatterns = [
    path("tenants/<slug>/reviews", reviews.list_or_decide, name="reviews"),
    path("tenants/<slug>/reviews/history", reviews.history, name="review-history"),
    path("artifacts/<artifact_id>", artifacts.show_artifact, name="artifact"),
    path("artifacts/<artifact_id>/review", artifacts.review_artifact, name="review-artifact"),
    path("artifacts/<artifact_id>/image", artifacts.show_image, name="artifact-image"),
    path("artifacts/<artifact_id>/download", artifacts.download_artifact, name="download-artifact"),
    path("sessions/<session_id>/publications", publications.list_or_publish, name="publications"),
    path(
        "sessions/<session_id>/artifacts/download",
        publications.download_session_artifacts,
        name="download-session-zip",
    ),
    path("publications/<publication_id>", publications.show_publication, name="publication"),
    path("publications/<publication_id>/download", publications.download_publication, name="download-zip"),
    path("tenants/<slug>/jobs", jobs.list_jobs, name="jobs"),
    path("jobs/<job_id>", jobs.show_job, name="job"),
    path("jobs/<job_id>/cancel", jobs.cancel_job, name="cancel-job"),
]
