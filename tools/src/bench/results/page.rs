//! The frame and the common parts of an HTML report, which needs no other file and runs no script.

use super::text::Cells;

pub(in crate::bench) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// Returns a whole page. `title` and `body` are HTML already.
pub(in crate::bench) fn page(title: &str, body: &str) -> String {
    include_str!("template.html").replace("TITLE", title).replace("BODY\n", body)
}

pub(super) fn table(title: &str, cells: &Cells) -> String {
    let row = |(index, cells): (usize, &Vec<String>)| {
        let tag = if index == 0 { "th" } else { "td" };
        format!(
            "<tr>{}</tr>\n",
            String::from_iter(cells.iter().map(|it| format!("<{tag}>{}</{tag}>", escape(it))))
        )
    };
    let rows: String = cells.iter().enumerate().map(row).collect();
    format!("<h2>{title}</h2>\n<div class=wide><table>\n{rows}</table></div>\n")
}

pub(super) fn suspect_list(findings: &[(&str, String)]) -> String {
    let item = |(label, text): &(&str, String)| match *label {
        "suspect" => format!("<li class=bad>{}</li>\n", escape(text)),
        _ => format!("<li>{label}: {}</li>\n", escape(text)),
    };
    match findings {
        [] => "<h2>Suspects</h2>\n<p>None: no OSD and no host stands out.</p>\n".into(),
        _ => format!(
            "<h2>Suspects</h2>\n<ul>\n{}</ul>\n",
            String::from_iter(findings.iter().map(item))
        ),
    }
}
