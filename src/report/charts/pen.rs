//! SVG that fits any width with text of one size: x is a percentage, and y is in pixels.

use std::fmt::Write;

use minijinja::HtmlEscape;

use crate::domain::text;

/// The reader's own text colour, so that a dark theme needs no second drawing.
pub const INK: &str = "currentColor";
pub const BUDGET: &str = "#d9412e";

pub type Spot = (f64, f64);

#[derive(Clone, Copy)]
pub enum Side {
    Start,
    Middle,
    End,
}

/// Shortens in the middle, because ids differ at both ends.
pub fn shortened(label: &str, most: usize) -> String {
    let letters: Vec<char> = text::excerpt(label, 400).chars().collect();
    if letters.len() <= most {
        return letters.into_iter().collect();
    }
    letters[..most / 2]
        .iter()
        .chain(&['…'])
        .chain(&letters[letters.len() + 1 + most / 2 - most..])
        .collect()
}

/// Each `look` is more attributes, of our own making.
#[derive(Default)]
pub struct Pen(pub String);

impl Pen {
    fn element(&mut self, name: &str, attributes: std::fmt::Arguments, tip: &str) {
        // Writing to a string cannot fail.
        let _ = match tip {
            "" => write!(self.0, "<{name} {attributes}/>"),
            tip => write!(
                self.0,
                "<{name} {attributes}><title>{}</title></{name}>",
                HtmlEscape(&text::excerpt(tip, 400))
            ),
        };
    }

    pub fn line(&mut self, (x1, y1): Spot, (x2, y2): Spot, colour: &str, look: &str) {
        self.element(
            "line",
            format_args!(
                r#"x1="{x1:.2}%" y1="{y1:.1}" x2="{x2:.2}%" y2="{y2:.1}" stroke="{colour}" {look}"#
            ),
            "",
        );
    }

    pub fn path(&mut self, spots: &[Spot], colour: &str, look: &str) {
        spots
            .windows(2)
            .for_each(|pair| self.line(pair[0], pair[1], colour, look));
    }

    /// A ring unless `is_filled`.
    pub fn dot(&mut self, (x, y): Spot, colour: &str, is_filled: bool, tip: &str) {
        let fill = u8::from(is_filled);
        self.element("circle", format_args!(r#"cx="{x:.2}%" cy="{y:.1}" r="4" stroke="{colour}" stroke-width="2" fill="{colour}" fill-opacity="{fill}""#), tip);
    }

    pub fn patch(
        &mut self,
        (x, y): Spot,
        (width, height): Spot,
        colour: &str,
        look: &str,
        tip: &str,
    ) {
        self.element("rect", format_args!(r#"x="{x:.2}%" y="{y:.1}" width="{width:.2}%" height="{height:.1}" fill="{colour}" {look}"#), tip);
    }

    /// A polygon takes no percentages, so it is stretched by a view box of its own.
    pub fn band(&mut self, spots: &[Spot], colour: &str) {
        let points: String = spots
            .iter()
            .map(|(x, y)| format!("{x:.2},{y:.1} "))
            .collect();
        let _ = write!(
            self.0,
            r#"<svg width="100%" height="1000" viewBox="0 0 100 1000" preserveAspectRatio="none"><polygon class="band" points="{points}" fill="{colour}" opacity="0.18"/></svg>"#
        );
    }

    /// Centred on `y`.
    pub fn text(&mut self, (x, y): Spot, side: Side, words: &str, colour: &str, look: &str) {
        let anchor = ["start", "middle", "end"][side as usize];
        let _ = write!(
            self.0,
            r#"<text x="{x:.2}%" y="{:.1}" text-anchor="{anchor}" fill="{colour}" {look}>{}</text>"#,
            y + 4.5,
            HtmlEscape(words)
        );
    }

    /// What `draw` adds can be switched on and off in the page.
    pub fn series(&mut self, id: &str, is_shown: bool, draw: impl FnOnce(&mut Pen)) {
        let display = if is_shown { "inline" } else { "none" };
        let _ = write!(
            self.0,
            r#"<g class="series" data-id="{}" display="{display}">"#,
            HtmlEscape(id)
        );
        draw(self);
        self.0.push_str("</g>");
    }
}
