"""The HTML representation of a run in a notebook."""

from anomaly.pipeline.run import Run
from anomaly.report.gallery import render_top_candidates, to_data_uri
from anomaly.report.page import create_template_environment
from anomaly.report.sample_views import encode_image

_THUMBNAIL_COUNT = 12


def render_run_html(run: Run) -> str:
    """Return an HTML fragment with thumbnails of the top candidates of `run`."""
    thumbnails = [
        (to_data_uri(encode_image(image), "png"), text)
        for image, text in render_top_candidates(run, _THUMBNAIL_COUNT)
    ]
    return (
        create_template_environment()
        .get_template("notebook.html")
        .render(run=run, thumbnails=thumbnails)
    )
