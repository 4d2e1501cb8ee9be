//! Opens a page in Chromium, from PATH, and runs a script in it as a reader would act.

use serde_json::Value;

use super::Scratch;

/// What every script may use. Only what is drawn within the window's width counts as seen.
const EYES: &str = r#"
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const box = (element) => element.getBoundingClientRect();
const isSeen = (element) => element.checkVisibility() && box(element).width > 0 && box(element).left >= 0 && box(element).right <= innerWidth;
const read = (selector, root) => all(selector, root).filter(isSeen).map((element) => (element.innerText ?? element.textContent).trim());
const click = (selector, text) => all(selector).find((element) => isSeen(element) && element.textContent.includes(text)).click();
"#;

pub enum Medium {
    Light,
    Dark,
    Paper,
}

/// What `script` returns at each width. Frames give the widths, since no window can be as narrow as a phone.
pub fn look(scratch: &Scratch, run: &str, medium: Medium, script: &str) -> Vec<Value> {
    let mut page = scratch.read(format!("{run}/report.html"));
    let (widths, scheme): (&[u32], _) = match medium {
        Medium::Light => (&[390, 1440], 1),
        Medium::Dark => (&[390, 1440], 0),
        Medium::Paper => {
            page = page
                .replace("@media screen", "@media speech")
                .replace("@media print", "@media all");
            (&[700], 0)
        }
    };
    let reader = format!(
        "<script>{EYES}(async () => {{ {script} }})().catch(String).then((seen) => parent.postMessage(seen, '*'))</script></body>"
    );
    scratch.write("page.html", page.replace("</body>", &reader));
    let frames: String = widths
        .iter()
        .map(|width| format!("<iframe src='page.html' width={width} height=900></iframe>"))
        .collect();
    scratch.write("frames.html", format!(
        "<script>const seen = []; onmessage = (event) => {{ seen[event.source == frames[0] ? 0 : 1] = event.data; \
         document.title = '|' + [...new TextEncoder().encode(JSON.stringify(seen))] + '|' }}</script>{frames}"));

    let quiet = "--headless --disable-gpu --disable-quic --no-first-run --hide-scrollbars --disable-background-networking \
         --disable-component-update --disable-sync --virtual-time-budget=9000 --window-size=2000,1000 --dump-dom";
    let mut arguments: Vec<String> = quiet.split(' ').map(str::to_owned).collect();
    // Chromium's sandbox refuses to run as root.
    arguments.extend(
        nix::unistd::geteuid()
            .is_root()
            .then(|| "--no-sandbox".to_owned()),
    );
    arguments.extend([
        format!("--blink-settings=preferredColorScheme={scheme}"),
        format!("--user-data-dir={}", scratch.path("profile").display()),
        format!("file://{}", scratch.path("frames.html").display()),
    ]);
    let dom = scratch
        .launch("chromium", &arguments)
        .wait()
        .exits(0)
        .says("<title>|")
        .stdout;
    let bytes = dom
        .split("<title>")
        .nth(1)
        .unwrap()
        .split('|')
        .nth(1)
        .unwrap()
        .split(',');
    let seen: Vec<Value> =
        serde_json::from_slice(&bytes.map(|byte| byte.parse().unwrap()).collect::<Vec<u8>>())
            .unwrap();
    assert!(
        seen.len() == widths.len() && seen.iter().all(Value::is_object),
        "{seen:?}"
    );
    seen
}
