//! Generated images, of which no two have the same bytes or the same pixels, so that no cache of the server's can hit.
//!
//! Each size is encoded once. A copy then spells its key in the lowest bits of the JPEG's quantisation table, which
//! changes what it decodes to and costs the client nothing.

use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::jpeg::JpegEncoder;
use image::{Rgb, RgbImage};

use super::length::pick;
use super::spec::Images;
use crate::domain::{mix, uniform};

/// That of an ordinary photograph, so that the server has as much to decode.
const QUALITY: u8 = 80;
const TABLE_MARKER: [u8; 2] = [0xFF, 0xDB];
/// The marker, the segment's length and the table's number come before its 64 entries.
const TABLE: std::ops::Range<usize> = 5..69;

struct Jpeg {
    /// Up to the end of the table at least, in whole groups of base64.
    head: Vec<u8>,
    table: usize,
    rest: String,
}

impl Jpeg {
    fn new((width, height): (u32, u32)) -> Jpeg {
        let pixel = |x: u32, y: u32| {
            let noise = (mix(x.into(), y.into()) % 256) as u32;
            // A corner of pure noise has every frequency, so that every entry of the table shows.
            let grain = if x.max(y) < *Images::SIDES.start() {
                256
            } else {
                24
            };
            Rgb([255 * x / width, 255 * y / height, 128]
                .map(|tone| ((tone * (256 - grain) + noise * grain) / 256) as u8))
        };
        let mut head = Vec::new();
        JpegEncoder::new_with_quality(&mut head, QUALITY)
            .encode_image(&RgbImage::from_fn(width, height, pixel))
            .expect("the size is one that JPEG allows");
        let marker =
            memchr::memmem::find(&head, &TABLE_MARKER).expect("a JPEG has a quantisation table");
        let rest = head.split_off((marker + TABLE.end).next_multiple_of(3));
        Jpeg {
            head,
            table: marker + TABLE.start,
            rest: BASE64_STANDARD.encode(rest),
        }
    }

    fn put(&self, body: &mut Vec<u8>, key: u64) {
        let mut head = self.head.clone();
        for (bit, entry) in head[self.table..][..TABLE.len()].iter_mut().enumerate() {
            *entry += (key >> bit & 1) as u8;
        }
        body.extend(BASE64_STANDARD.encode(head).bytes());
        body.extend(self.rest.as_bytes());
    }
}

pub struct Album {
    count: (u32, u32),
    sizes: Vec<(Jpeg, f64)>,
}

impl Album {
    pub fn new(images: &Images) -> Album {
        let sizes = images
            .sizes
            .iter()
            .map(|(size, share)| (Jpeg::new(*size), *share));
        Album {
            count: images.count,
            sizes: sizes.collect(),
        }
    }

    /// One request's images as parts of a message, each after a comma.
    pub fn put(&self, body: &mut Vec<u8>, key: u64) {
        let (fewest, most) = self.count;
        let count = fewest + (uniform(key, 0) * f64::from(most - fewest + 1)) as u32;
        for key in (1..=count).map(|place| mix(key, place.into())) {
            let size = pick(self.sizes.iter().map(|(_, share)| *share), uniform(key, 0));
            body.extend(br#",{"type":"image_url","image_url":{"url":"data:image/jpeg;base64,"#);
            self.sizes[size].0.put(body, key);
            body.extend(br#""}}"#);
        }
    }
}
