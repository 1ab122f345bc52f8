//! The frame of an HTML report, which needs no other file and runs no script.

pub(super) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// Returns a whole page. `title` and `body` are HTML already.
pub(super) fn page(title: &str, body: &str) -> String {
    include_str!("template.html").replace("TITLE", title).replace("BODY\n", body)
}
