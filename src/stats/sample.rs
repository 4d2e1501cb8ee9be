//! Plain statistics of a sample.

pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values
        .into_iter()
        .fold((0.0, 0usize), |(sum, count), value| {
            (sum + value, count + 1)
        });
    (count > 0).then(|| sum / count as f64)
}

/// The population's variance, as `vllm bench serve` uses.
pub fn variance(values: impl IntoIterator<Item = f64> + Clone) -> Option<f64> {
    let centre = mean(values.clone())?;
    mean(values.into_iter().map(|value| (value - centre).powi(2)))
}

/// The standard error of the mean of independent values.
pub fn standard_error(values: &[f64]) -> Option<f64> {
    let degrees = values.len().checked_sub(1).filter(|degrees| *degrees > 0)?;
    Some((variance(values.iter().copied())? / degrees as f64).sqrt())
}

/// Interpolates linearly at (n - 1) x `share`. Reorders the values.
pub fn quantile(values: &mut [f32], share: f64) -> Option<f64> {
    let position = values.len().checked_sub(1)? as f64 * share.clamp(0.0, 1.0);
    let (_, below, above) = values.select_nth_unstable_by(position as usize, f32::total_cmp);
    let below = f64::from(*below);
    if position.fract() == 0.0 || below.is_infinite() {
        return Some(below);
    }
    let above = f64::from(above.iter().copied().fold(f32::INFINITY, f32::min));
    Some(below + (above - below) * position.fract())
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(
        &mut values
            .into_iter()
            .map(|value| value as f32)
            .collect::<Vec<_>>(),
        0.5,
    )
}

/// `count` consecutive parts of nearly equal size; fewer if there are too few values.
pub fn batches<T>(values: &[T], count: usize) -> impl Iterator<Item = &[T]> + Clone {
    let count = count.min(values.len());
    (0..count)
        .map(move |index| &values[index * values.len() / count..(index + 1) * values.len() / count])
}

/// The point within `reach` of 0 at which `is_beyond` turns true, after this many halvings.
pub fn bisect(reach: f64, halvings: usize, is_beyond: impl Fn(f64) -> bool) -> f64 {
    let (mut low, mut high) = (-reach, reach);
    for _ in 0..halvings {
        let middle = (low + high) / 2.0;
        *(if is_beyond(middle) {
            &mut high
        } else {
            &mut low
        }) = middle;
    }
    (low + high) / 2.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate_as_numpy_does() {
        assert_eq!(quantile(&mut [4.0, 1.0, 3.0, 2.0], 0.5), Some(2.5));
        assert_eq!(quantile(&mut [0.0, 100.0], 0.99), Some(99.0));
        assert_eq!(
            quantile(&mut [1.0, f32::INFINITY], 0.5),
            Some(f64::INFINITY)
        );
        assert_eq!(quantile(&mut [], 0.5), None);
    }
}
