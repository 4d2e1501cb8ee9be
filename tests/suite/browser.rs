//! The page in a real browser.

use crate::reports::{SWEEP, night};
use crate::support::Scratch;

/// Acts as a reader would, and leaves what it saw in the title.
const READER: &str = r#"<script>
const ids = () => [...document.querySelectorAll("td.id")].map((cell) => cell.textContent).join(" ");
const click = (label) => [...document.querySelectorAll("th button")].find((button) => button.textContent === label).click();
const drawn = () => [...document.querySelectorAll('.series[data-id="seqs-4"]')].filter((curve) => curve.getBoundingClientRect().width > 0).length;
const seen = [ids()];
click("max req/s"); seen.push(ids());
click("max req/s"); seen.push(ids(), drawn());
document.querySelector('input[value="seqs-4"]').click(); seen.push(drawn());
document.querySelector("circle.measured").dispatchEvent(new Event("pointerover", { bubbles: true }));
document.title = [...seen, document.getElementById("tip").textContent.includes("Measured on")].join("|");
</script>"#;

#[test]
#[ignore = "needs chromium on PATH"]
fn the_table_sorts_a_curve_hides_and_points_have_values() {
    let scratch = Scratch::new();
    night(
        &scratch,
        "run",
        &SWEEP.replace("[2, 4, 8]", "[2, 4, 16]"),
        0,
        1.0,
    );
    scratch.run("report run").exits(0);
    scratch.write(
        "page.html",
        scratch
            .read("run/report.html")
            .replace("</body>", &format!("{READER}</body>")),
    );
    let quiet = "--headless --disable-gpu --disable-quic --no-first-run \
         --disable-background-networking --disable-component-update --disable-sync \
         --dump-dom";
    let mut arguments: Vec<String> = quiet.split(' ').map(str::to_owned).collect();
    // Chromium's sandbox refuses to run as root.
    arguments.extend(
        nix::unistd::geteuid()
            .is_root()
            .then(|| "--no-sandbox".to_owned()),
    );
    arguments.extend([
        format!("--user-data-dir={}", scratch.path("profile").display()),
        format!("file://{}", scratch.path("page.html").display()),
    ]);
    scratch.launch("chromium", &arguments).wait().exits(0).says(
        "<title>seqs-16 seqs-4 seqs-2|seqs-2 seqs-4 seqs-16|seqs-16 seqs-4 seqs-2|2|0|true</title>",
    );
}
