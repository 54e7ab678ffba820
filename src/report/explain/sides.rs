//! The two sides of a race, their order, and what would order them.

use super::super::render::code;
use super::quoted_site;
use crate::case::{Operation, Site, short_name};
use crate::finding::{Finding, Overtaker, Sides};

fn deed(site: &Site) -> String {
    let verb = match site.operation() {
        Operation::Read => "reads".into(),
        Operation::Write => "writes".into(),
        Operation::Copy => "starts a copy".into(),
        _ => format!("executes {}", code(&site.opcode)),
    };
    format!("{verb} at {}", quoted_site(site))
}

/// The last site at which a stall fails is not the late access if it cannot meet the other side.
fn late_deed(Sides { late, overtaker, .. }: &Sides) -> String {
    let meets_global_memory = overtaker.as_ref().is_some_and(|it| it.site.is_in_global_memory());
    match late.site.is_in_shared_memory() && meets_global_memory {
        true => format!(
            "makes an access that has no site, such as a load of read-only data, soon after {}",
            quoted_site(&late.site)
        ),
        false => deed(&late.site),
    }
}

fn is_in_the_next_kernel(finding: &Finding, late: &Site, other: &Site) -> bool {
    let launches = finding.capture.iter().flat_map(|origin| &origin.launches);
    let kernels = Vec::from_iter(launches.map(|launch| &launch.kernel));
    kernels == [&late.function, &other.function] && late.function != other.function
}

fn who(finding: &Finding, late: &Site, other: &Overtaker) -> String {
    let warp = other.warp.map_or("another warp".into(), |warp| format!("warp {warp}"));
    match other.is_in_the_same_cta {
        _ if late.function != other.site.function && finding.capture.is_some() => {
            format!("{warp} in {}", code(short_name(&other.site.function)))
        }
        Some(true) => format!("{warp} of the same CTA"),
        Some(false) => format!("{warp} of another CTA"),
        None => warp,
    }
}

pub fn account(finding: &Finding) -> Vec<String> {
    let Some(sides @ Sides { late, overtaker, .. }) = &finding.sides else { return Vec::new() };
    let first = format!("The late side: {} {}.", late.who(), late_deed(sides));
    let Some(other) = overtaker else {
        let launches = finding.capture.as_ref().map_or(&[][..], |origin| &origin.launches);
        // A warp of one number has one stall in both kernels, so its namesake cannot be held back.
        let lead = match launches {
            [first, _] if first.kernel == late.site.function => {
                " The second kernel may start before the first has ended. If it uses that memory, it must \
                 first call `cudaGridDependencySynchronize()` (`griddepcontrol.wait`)."
            }
            _ => "",
        };
        return vec![format!(
            "{first} A stall after that does no harm. What overtakes it was not found.{lead}"
        )];
    };
    let both = format!(
        "{first} The other side: {} {}, and does not wait for it. With that side held back too, {} trials in a row passed.",
        who(finding, &late.site, other),
        deed(&other.site),
        other.passed_trials
    );
    [both].into_iter().chain(advice(finding, &late.site, other).map(Into::into)).collect()
}

/// Only for the pairs whose remedy follows from what they are.
fn advice(finding: &Finding, late: &Site, other: &Overtaker) -> Option<&'static str> {
    use Operation::{Arrival, Copy, Read, Signal, Write};
    Some(match (late.operation(), other.site.operation(), other.is_in_the_same_cta) {
        _ if is_in_the_next_kernel(finding, late, &other.site) => {
            "The wait is missing in the second kernel, which may start before the first has ended. It must call \
             `cudaGridDependencySynchronize()` (`griddepcontrol.wait`) before that access."
        }
        (Read | Write, Read | Write, Some(true)) => {
            "A barrier that both warps pass, such as `__syncthreads()`, would order them: after the late access, and \
             before the other one."
        }
        (Read | Write, Read | Write, Some(false)) => {
            "A CTA's barrier cannot order them. Within a cluster `cluster.sync()` between the two would, and otherwise \
             a flag that is set with release order after the late access, and read with acquire order before the other."
        }
        (Read, Copy, _) => {
            "The copy refills memory that is still to be read. It must wait for every reader, at a barrier or at an \
             mbarrier on which each of them arrives after its read."
        }
        (Write, Copy, _) => {
            "The copy starts before the write. A barrier between them would order them, and before a bulk copy \
             the writers also need `fence.proxy.async`."
        }
        (Read | Write, Signal | Arrival, Some(true)) => {
            "One warp signals before all of its CTA are done. A barrier before the signal would order them, and a \
             signal to another CTA also needs a fence or release order."
        }
        _ => return None,
    })
}

/// Two columns, for the late warp and for the other, in the order of a trial that fails.
pub fn order(finding: &Finding) -> Vec<[String; 2]> {
    let Some(sides @ Sides { late, overtaker: Some(other), .. }) = &finding.sides else {
        return Vec::new();
    };
    vec![
        [format!("{} is stalled", late.who()), String::new()],
        [String::new(), format!("{} {}", who(finding, &late.site, other), deed(&other.site))],
        [format!("it {}", late_deed(sides)), String::new()],
    ]
}

/// The inline chains that a sentence cannot hold. In a library of templates, the line that matters
/// is often neither the first nor the last.
pub fn callers(finding: &Finding) -> Option<String> {
    let Sides { late, overtaker, .. } = finding.sides.as_ref()?;
    let other = overtaker.iter().map(|other| ("other", &other.site));
    let chain = |(side, site): (&str, &Site)| {
        let lines = site.frames.iter().map(|frame| format!("\n  {frame}  {}", frame.text));
        format!("The {side} side and its callers:{}", String::from_iter(lines))
    };
    let deep = [("late", &*late.site)].into_iter().chain(other).filter(|it| it.1.frames.len() > 2);
    deep.map(chain).reduce(|late, other| format!("{late}\n{other}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::Capture;
    use crate::report::examples;

    fn said(late: &str, other: &str, change: fn(&mut Finding)) -> String {
        let mut finding = examples::wrong_result();
        finding.sides = Some(examples::sides((late, 55), (other, 48)));
        change(&mut finding);
        account(&finding).join("\n")
    }

    fn other_side(finding: &mut Finding) -> &mut Overtaker {
        finding.sides.as_mut().unwrap().overtaker.as_mut().unwrap()
    }

    #[test]
    fn both_sides_are_named_with_what_would_order_them() {
        let text = said("ld.shared", "STS", |_| ());
        for part in [
            "warp 3 of every CTA reads at kernel.cu:55",
            "warp 0 of the same CTA writes at kernel.cu:48",
            "__syncthreads",
        ] {
            assert!(text.contains(part), "{text}");
        }
        let elsewhere = said("STG", "LDG", |it| other_side(it).is_in_the_same_cta = Some(false));
        assert!(elsewhere.contains("of another CTA") && !elsewhere.contains("__syncthreads"));
        let next_kernel = said("STG", "LDG", |finding| {
            let first = finding.sides.as_ref().unwrap().late.site.function.clone();
            let pair = Capture::example(&first, [1, 2], 3).followed_by(&Capture::example(
                "next",
                [1, 3],
                4,
            ));
            finding.capture = pair.map(|pair| pair.origin());
            other_side(finding).site.function = "next".into();
        });
        assert!(
            next_kernel.contains("warp 0 in `next`")
                && next_kernel.contains("cudaGridDependencySynchronize")
        );
    }

    #[test]
    fn a_site_in_other_memory_is_not_called_the_late_access() {
        let text = said("ld.shared", "st.global", |_| ());
        assert!(text.contains("has no site") && text.contains("soon after kernel.cu:55"), "{text}");
        assert!(!said("ld", "st.global", |_| ()).contains("has no site"));
    }

    #[test]
    fn a_deep_inline_chain_is_given_whole() {
        let mut finding = examples::wrong_result();
        finding.sides = Some(examples::sides(("LDS", 55), ("STS", 48)));
        assert_eq!(callers(&finding), None);
        let caller = |line| Site::example("", line, "call();").frames.remove(0);
        other_side(&mut finding).site.frames.extend([7, 8].map(caller));
        let text = callers(&finding).unwrap();
        assert!(text.starts_with("The other side") && text.contains("\n  kernel.cu:7  call();\n"));
    }

    #[test]
    fn no_advice_is_given_beyond_the_evidence() {
        assert_eq!(
            said("LDS", "STS", |it| other_side(it).is_in_the_same_cta = None).lines().count(),
            1
        );
        assert_eq!(said("fence.proxy", "STS", |_| ()).lines().count(), 1);
        assert!(
            said("LDS", "STS", |it| it.sides.as_mut().unwrap().overtaker = None)
                .ends_with("was not found.")
        );
    }
}
